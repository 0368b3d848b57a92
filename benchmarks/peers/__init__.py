"""FedAvg on the other simulators. Each module runs in its own environment."""
