"""What a channel raises when another attempt may do better."""


class SendError(Exception):
    """The provider certainly did not take the notification. Retry, no sooner than `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = float(retry_after)
