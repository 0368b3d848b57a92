"""The command `python -m tff_xla_bridge`.

`main` reads its flags, `programs` runs the user's script or module, and `replacing`
puts our contexts in the place of native's once that has imported TFF.
"""
