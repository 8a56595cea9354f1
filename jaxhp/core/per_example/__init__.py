"""Running a module that knows of no batch and no mesh, on each example alone."""
