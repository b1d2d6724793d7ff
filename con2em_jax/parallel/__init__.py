"""Where a run computes: its devices, its hosts and their memory."""
