from tests.workflows.inline import inline

__all__ = ["inline"]
