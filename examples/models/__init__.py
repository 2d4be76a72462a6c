"""One linear forecaster, written in each framework.

`Model.step(past, future)` takes a step of gradient descent on the absolute error, and returns the
loss of each row.
"""

LEARNING_RATE = 0.015
