"""matfree beside what a user would pick instead. Peers run in environments of their own, which need no matfree."""
