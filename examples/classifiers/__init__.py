"""One small convolutional network, written in torch and in JAX.

`Classifier.step(images, targets)` takes a step of Adam on the cross-entropy, and returns that loss.
`Classifier.log_probabilities(images)` gives a numpy array. Images have their channels first.
"""

WIDTHS = (16, 32)
LEARNING_RATE = 0.01
