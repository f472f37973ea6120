"""The run: its plan, its state and its loop. This is the only place where the other parts are joined."""
