"""The programs behind the make targets, and the helpers that they share with the tests. None is shipped."""
