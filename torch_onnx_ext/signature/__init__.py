"""The interface of the model: nested inputs and outputs, axes and state."""
