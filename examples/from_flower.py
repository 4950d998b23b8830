"""A Flower client, unchanged, in an encrypted federation with one attacker. It needs: pip install flwr"""

import torch
from flwr.client import NumPyClient
from sklearn.datasets import load_digits

import fedveil


class FlowerClient(NumPyClient):
    def __init__(self, model, x, y):
        self.model, self.x, self.y = model, x, y

    def get_parameters(self, config):
        return [tensor.cpu().numpy() for tensor in self.model.state_dict().values()]

    def fit(self, parameters, config):
        state = zip(self.model.state_dict(), map(torch.tensor, parameters), strict=True)
        self.model.load_state_dict(dict(state))
        optimiser = torch.optim.Adam(self.model.parameters(), lr=config["lr"])
        for batch in torch.randperm(len(self.x)).split(16):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(self.model(self.x[batch]), self.y[batch]).backward()
            optimiser.step()
        return self.get_parameters(config), len(self.x), {}


def train(model, x, y):
    client = FlowerClient(model, x, y)
    return client.fit(client.get_parameters({}), {"lr": 0.01})


if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
    digits = load_digits()
    x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    validation, test, *clients = [(x[rows], y[rows]) for rows in torch.randperm(len(x)).chunk(7)]

    config = {"rounds": 5, "attack.kind": "label-flip", "encryption.scheme": "ckks", "transport": "grpc"}
    result = fedveil.simulate(model, clients, validation, test, config=config, train=train)
    print(f"test accuracy: {result.summary['test_accuracy']:.1%}")
