"""A graph of operators as Funcs: its layouts, its constants, and what joins which store. It knows no file format."""
