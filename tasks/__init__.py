"""Whatever changes data: a workflow, or a single step where one transaction is enough."""
