"""The part of TensorFlow's protobuf schema that graphs need.

It has a descriptor pool of its own, so a real TensorFlow can share the process. Enums
are read as integers and maps as lists of entries, which are the same on the wire. The
message classes are made at run time, so their instances are typed `Any`.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

# Each field is "name:number:type", with a star on the type if it is repeated.
_MESSAGES = {
    "Dim": "size:1:int64",
    "Shape": "dim:2:Dim* unknown_rank:3:bool",
    "Tensor": """dtype:1:int32 shape:2:Shape content:4:bytes float32:5:float*
        float64:6:double* int32:7:int32* string:8:bytes* complex64:9:float*
        int64:10:int64* bool:11:bool* complex128:12:double* half:13:int32*
        uint32:16:uint32* uint64:17:uint64*""",
    "List": """s:2:bytes* i:3:int64* f:4:float* b:5:bool* type:6:int32* shape:7:Shape*
        tensor:8:Tensor* func:9:Callee*""",
    "Value": """list:1:List s:2:bytes i:3:int64 f:4:float b:5:bool type:6:int32
        shape:7:Shape tensor:8:Tensor func:10:Callee""",
    "Attribute": "key:1:string value:2:Value",
    "Callee": "name:1:string",
    "Node": "name:1:string op:2:string input:3:string* attr:5:Attribute*",
    "Argument": "name:1:string type:3:int32",
    "Signature": "name:1:string input:2:Argument* output:3:Argument*",
    "Pair": "key:1:string value:2:string",
    "Function": "signature:1:Signature node:3:Node* ret:4:Pair* control_ret:6:Pair*",
    "Library": "function:1:Function*",
    "Graph": "node:1:Node* library:2:Library",
}


def _graph_class() -> Any:
    field_proto = descriptor_pb2.FieldDescriptorProto
    # In proto3, as in TensorFlow, a name that is not UTF-8 fails to parse.
    file = descriptor_pb2.FileDescriptorProto(
        name="graph.proto", package="graph", syntax="proto3"
    )
    for name, fields in _MESSAGES.items():
        declared = file.message_type.add(name=name)
        if name == "Value":  # Or a zero could not be told from no value.
            declared.oneof_decl.add(name="value")
        for text in fields.split():
            field_name, number, starred = text.split(":")
            kind = starred.removesuffix("*")
            field = declared.field.add(name=field_name, number=int(number))
            if declared.oneof_decl:
                field.oneof_index = 0
            label = "LABEL_OPTIONAL" if kind == starred else "LABEL_REPEATED"
            field.label = getattr(field_proto, label)
            if kind in _MESSAGES:
                field.type, field.type_name = field_proto.TYPE_MESSAGE, f".graph.{kind}"
            else:
                field.type = getattr(field_proto, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("graph.Graph"))


_Graph = _graph_class()


def parse_graph(data: bytes) -> Any:
    """Parses a serialised `GraphDef`."""
    try:
        return _Graph.FromString(data)
    except message.DecodeError as error:
        raise ValueError(f"The TensorFlow graph is corrupt: {error}") from None
