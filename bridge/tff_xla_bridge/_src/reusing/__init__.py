"""Runs a computation that was built again on the program of an earlier build.

Two builds of one computation differ in the names of their functions, and often in
constants: a rate, the round's number, the seeds of Keras's initialisers. The first
build is compiled as it is. If a later one has other constants, a *template* is compiled
that takes those as arguments, and it serves all the builds after that.

Read `templates` first. It compares the builds' `outlines`, and `lifting` turns the
constants into arguments.
"""
