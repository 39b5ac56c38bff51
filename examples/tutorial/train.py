"""Trains a small classifier of reviews, from the word ids and star ratings in reviews.csv."""

import csv

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Reviews(Dataset):
    def __init__(self, path):
        with open(path, newline="") as file:
            self.rows = list(csv.DictReader(file))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        words = torch.tensor([int(word) for word in row["words"].split()])
        return {"id": row["id"], "words": words, "label": int(row["stars"]) - 1}


torch.manual_seed(0)
model = nn.Sequential(nn.EmbeddingBag(100, 16), nn.Linear(16, 5))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in DataLoader(Reviews("reviews.csv"), batch_size=8, shuffle=True):
    loss = nn.functional.cross_entropy(model(batch["words"]), batch["label"])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("trained")
