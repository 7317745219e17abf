"""One module a task: its scenarios, the arrays that it records and its targets."""
