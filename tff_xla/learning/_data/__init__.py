"""Splits of a data set, the clients' ids, and `ClientStore`."""
