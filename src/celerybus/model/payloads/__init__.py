"""How payloads, a run's arguments, a step's results and a notification's data are stored, and come back."""

from celerybus.model.payloads.text import MASK, MAX_BYTES, MAX_DEPTH, SECRETS, decode, encode, masked, secrets_in

__all__ = ["MASK", "MAX_BYTES", "MAX_DEPTH", "SECRETS", "decode", "encode", "masked", "secrets_in"]
