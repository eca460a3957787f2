# One layer's weights are multiplied by a thousand.
faults: [blown_layer]
