from .fashion_mnist import FashionMNIST as FashionMNIST
from .folders.clouds import CloudFolder as CloudFolder
from .folders.images import ImageFolder as ImageFolder
from .folders.parts import Parts as Parts
from .modelnet.splits import ModelNet as ModelNet
from .sample_readers import sample_reader as sample_reader
from .samples import pack_clouds as pack_clouds
from .shapes import GeneratedShapes as GeneratedShapes
