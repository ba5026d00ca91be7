"""Keras 3 on the JAX backend: fit, evaluate and predict with an embedding, Conv1D and GRU classifier."""

import json
import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
from keras import layers

SEED = 0
TOLERANCE = {"rtol": 3e-3, "atol": 5e-4}

keras.utils.set_random_seed(SEED)
rng = np.random.default_rng(SEED)
tokens = rng.integers(0, 30, (320, 16))
labels = ((tokens < 10).sum(1) > 5).astype("int32")

model = keras.Sequential(
    [
        keras.Input((16,), dtype="int32"),
        layers.Embedding(30, 12),
        layers.Conv1D(16, 3, activation="gelu"),
        layers.AveragePooling1D(2),
        layers.GRU(12),
        layers.Dropout(0.1),
        layers.Dense(2, activation="softmax"),
    ]
)
model.compile(optimizer=keras.optimizers.Adam(5e-3), loss="sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(tokens[:256], labels[:256], batch_size=32, epochs=4, validation_split=0.125, verbose=2)
test_loss, _ = model.evaluate(tokens[256:], labels[256:], verbose=0)

print(
    json.dumps(
        {
            "losses": history.history["loss"],
            "test_loss": test_loss,
            "probabilities": model.predict(tokens[256:260], verbose=0)[:, 1].tolist(),
        }
    )
)
