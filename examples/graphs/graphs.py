"""Which process made a graph? The nodes have no features, so only its structure tells."""

import random

import networkx
import torch
from torch import nn
from torch_geometric.nn import GIN, global_mean_pool
from torch_geometric.utils import from_networkx

import expt

PROCESSES = {
    "random": lambda nodes, seed: networkx.gnm_random_graph(nodes, 2 * nodes, seed),
    "small world": lambda nodes, seed: networkx.watts_strogatz_graph(nodes, 4, 0.3, seed),
    "preferential": lambda nodes, seed: networkx.barabasi_albert_graph(nodes, 2, seed),
}


def graph(seed):
    label = seed % len(PROCESSES)
    data = from_networkx(list(PROCESSES.values())[label](random.Random(seed).randint(20, 40), seed))
    data.x, data.y = torch.ones(data.num_nodes, 1), torch.tensor([label])
    return data


def generated(size: int = 600):
    graphs = [graph(seed) for seed in range(size + 300)]
    return expt.Splits(graphs[300:], val=graphs[:150], test=graphs[150:300], class_names=list(PROCESSES))


class Classifier(nn.Module):
    """expt passes each field of a batch that `forward` names."""

    def __init__(self, in_channels: int, num_classes: int, width: int = 32):
        super().__init__()
        self.layers, self.head = GIN(in_channels, width, num_layers=2), nn.Linear(width, num_classes)

    def forward(self, x, edge_index, batch):
        return self.head(global_mean_pool(self.layers(x, edge_index), batch))
