"""Chooses the devices that run the clients, and talks to the other hosts.

Read `meshes` first: it makes the `Devices` that a context passes to everything below
it. `multihost` matters only when the mesh spans several processes.
"""
