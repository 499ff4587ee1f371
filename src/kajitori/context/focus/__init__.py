"""These capabilities keep a long run on its task: a plan, reminders of the goal, and tools loaded on demand."""
