"""The journal that a run is made of, and `step`, which makes code durable on top of it."""
