"""The intermediate representation: indices, expressions, statements and programs."""
