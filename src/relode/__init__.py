"""Networks whose depth is a computation: constructed ReLU nets, and ResNets as ODEs."""
