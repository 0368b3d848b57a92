"""Reads the argument of a call, and holds the clients' data between calls.

Read `arguments` first: it walks an argument and turns it into flat values, which are
the tensors and sequences that are left of a type without its structs and placements.

The clients' data are held at three levels:

1. Users hold whole values. A `Population` has the data of all clients in a `store`, a
   `Cohort` picks some of them, `ClientValues` is a result at the clients, and `to_jax`
   adds `Packed`.
2. Between programs, each flat value at the clients is one `per_client.PerClient`:
   `HostData` for NumPy arrays, `CohortView` for some clients of a population,
   `DeviceData` for what a program left on the devices, and `LazyData` for clients that
   are not loaded yet. Other packages use their methods, such as `member`, `select` and
   `to_host`, and need not know how each one stores its arrays.
3. Inside a program, it is a `lowering.RaggedInput` or a `lowering.StackedInput`. The
   package `packing` makes those from a `PerClient`.
"""
