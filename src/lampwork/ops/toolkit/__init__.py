"""Rules and algorithms that several families of operators share."""
