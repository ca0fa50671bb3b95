"""How work meets the machine: compiling, devices, processes, threads and memory."""
