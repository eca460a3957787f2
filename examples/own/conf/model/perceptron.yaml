_target_: mine.perceptron
width: 64
