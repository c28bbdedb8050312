"""The array libraries that call lampwork. Their private interfaces are used only here."""
