import torch
from first_step import Exit
from mine import Net, Vectors

model, train, val = Net(), Vectors(6400), Vectors(64)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.05)
for x, y in torch.utils.data.DataLoader(train, 32, shuffle=True):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    Exit().on_step()
