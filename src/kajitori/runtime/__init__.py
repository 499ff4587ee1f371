"""The runtime starts, resumes, steers and replays the runs of any program, in one journal."""
