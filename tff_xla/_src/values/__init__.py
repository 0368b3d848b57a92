"""What front ends, the compiler and the runtime hand each other.

`structures` turns nested values into flat ones and back. `sequences` has the forms of
a flat value that is a sequence.
"""
