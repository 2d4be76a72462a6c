"""Running a task: inline, on threads or in processes."""
