"""Fine-tunes a pretrained image model with FedAvg, on a folder of folders of images.

Each inner folder is a class, and the clients differ in their mix of classes. It needs
the extras `data` and `torch`, and the package `transformers`. The default
model is a download of 100 MB.
"""

import argparse
import pathlib

import optax
import torch
import transformers
from PIL import Image

import tff_xla
from tff_xla import data, learning

Batch = tuple[torch.Tensor, torch.Tensor]


class Images(torch.utils.data.Dataset):
    """The images in a folder's folders, as the model's own processor prepares them."""

    def __init__(self, folder: pathlib.Path, processor: object) -> None:
        suffixes, self.processor = Image.registered_extensions(), processor
        found = sorted(folder.glob("[!.]*/[!.]*"))
        self.files = [file for file in found if file.suffix.lower() in suffixes]
        self.classes = sorted({file.parent.name for file in self.files})
        self.labels = [self.classes.index(file.parent.name) for file in self.files]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with Image.open(self.files[index]) as image:
            inputs = self.processor(image.convert("RGB"), return_tensors="pt")
        return inputs.pixel_values[0], self.labels[index]


def loss(net: torch.nn.Module, batch: Batch) -> tuple[torch.Tensor, dict]:
    logits, labels = net(pixel_values=batch[0]).logits, batch[1]
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    return losses, {"accuracy": logits.argmax(1) == labels}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("images", type=pathlib.Path, help="a folder with a folder for each class")
    add("--model", default="microsoft/resnet-50", help="a name or a folder")
    add("--out", default="fine-tuned", type=pathlib.Path, help="the result's folder")
    add("--clients", default=4, type=int)
    add("--rounds", default=10, type=int)
    add("--learning-rate", default=0.02, type=float)
    args = parser.parse_args(argv)
    processor = transformers.AutoImageProcessor.from_pretrained(args.model)
    images = Images(args.images, processor)
    if len(images.classes) < 2:
        parser.error(f"{args.images} needs a folder of images for each of two classes")

    tff_xla.set_sync_local_xla_execution_context()
    split = learning.split_dirichlet(images.labels, args.clients, alpha=1, min_size=3)
    train, test = data.train_test_split(learning.population(images, split))

    torch.manual_seed(0)
    net = transformers.AutoModelForImageClassification.from_pretrained(
        args.model,
        dtype=torch.float32,
        id2label=dict(enumerate(images.classes)),
        label2id={name: i for i, name in enumerate(images.classes)},
        ignore_mismatched_sizes=True,  # The last layer is new.
    )
    # It stays in evaluation mode, so batch norm keeps its pretrained statistics.
    model = learning.from_torch(net, loss, train)
    process = learning.fed_avg(model, optax.sgd(args.learning_rate), batch_size=8)
    evaluation = learning.Evaluation(model, batch_size=8)
    print(f"Accuracy before: {evaluation(model, test)['accuracy']:.1%}")
    state, _ = learning.train(process, train, rounds=args.rounds)
    print(f"Accuracy after: {evaluation(state, test)['accuracy']:.1%}")
    model.to_module(state).save_pretrained(args.out)
    processor.save_pretrained(args.out)


if __name__ == "__main__":
    main()
