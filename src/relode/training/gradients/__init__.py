"""Testing a task's gradient, and measuring what each gradient mode costs."""
