"""What training reports: its metrics, what it skipped, and its first and last lines."""
