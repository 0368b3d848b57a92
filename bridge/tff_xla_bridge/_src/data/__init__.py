"""Reads `tf.data` pipelines as native would, but each client's data only once.

Reading and sending data often costs more than a compiled round does. So the worker
stores each client's *rows*: the part of its pipeline that depends only on constants and
files. A later call sends only their name, and how to shuffle and batch them.

Read `reading` first. It serialises a pipeline into a graph (`graphs`), has `recipes`
split that into the rows and the rest, names the rows by their content (`fingerprints`),
and runs TensorFlow for the rows (`tables`) and their order (`orders`) where it must.
`encoding` puts the outcome into a message. `ops` is what we know about each op.
"""
