from jaxdef.optimiser.kernels import winograd


def prefers_winograd(machine, window, inputs, outputs):
    return winograd.applies(window) and min(window.output_shape[1:]) > 2
