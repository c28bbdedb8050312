"""Puts models from other people's libraries through lampwork. See docs/libraries.md."""
