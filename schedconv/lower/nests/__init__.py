"""From a Func's loop directives to its statements, which still read every tensor where it lies."""
