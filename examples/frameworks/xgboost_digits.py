"""Boosted trees on scikit-learn's handwritten digits. Each worker sees only some of the ten digits.

gang run -N 2 xgboost_digits.py
"""

import numpy as np
import xgboost as xgb
from sklearn.datasets import load_digits

images, labels = load_digits(return_X_y=True)

with xgb.collective.CommunicatorContext():
    rank = xgb.collective.get_rank()
    own = labels % xgb.collective.get_world_size() == rank
    settings = {"objective": "multi:softprob", "num_class": 10, "max_depth": 3}
    model = xgb.train(settings, xgb.DMatrix(images[own], labels[own]), num_boost_round=5)

scores = model.inplace_predict(images)
accuracy = (scores.argmax(1) == labels).mean()
print(f"shard {rank}: {own.sum()} rows, accuracy {accuracy:.4f}, norm {np.linalg.norm(scores):.6f}")
if rank == 0:
    model.save_model("model.json")
