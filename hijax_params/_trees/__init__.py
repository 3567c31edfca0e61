"""One walk over any tree, and the functions that select, edit and describe its parameters."""
