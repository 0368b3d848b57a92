"""Makes the classes of protobuf messages from a short description of their fields.

Each has a descriptor pool of its own, so a real TensorFlow can share the process.
"""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def make_class(messages: Mapping[str, str], root: str, one_of: str) -> Any:
    """Returns the class of the message `root`.

    Args:
        messages: For each name, its fields. Each is "name:number:type", with a star on
            the type if it is repeated.
        root: The name of the outermost message.
        one_of: The message of whose fields only one is set, as its `value`.
    """
    field_proto = descriptor_pb2.FieldDescriptorProto
    # In proto3, as in TensorFlow, a name that is not UTF-8 fails to parse.
    file = descriptor_pb2.FileDescriptorProto(
        name="graph.proto", package="graph", syntax="proto3"
    )
    for name, fields in messages.items():
        declared = file.message_type.add(name=name)
        if name == one_of:  # Or a zero could not be told from no value.
            declared.oneof_decl.add(name="value")
        for text in fields.split():
            field_name, number, starred = text.split(":")
            kind = starred.removesuffix("*")
            field = declared.field.add(name=field_name, number=int(number))
            if declared.oneof_decl:
                field.oneof_index = 0
            label = "LABEL_OPTIONAL" if kind == starred else "LABEL_REPEATED"
            field.label = getattr(field_proto, label)
            if kind in messages:
                field.type, field.type_name = field_proto.TYPE_MESSAGE, f".graph.{kind}"
            else:
                field.type = getattr(field_proto, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"graph.{root}"))
