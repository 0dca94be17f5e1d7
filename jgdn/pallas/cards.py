"""The cards."""

Card = str
