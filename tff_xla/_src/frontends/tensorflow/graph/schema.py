"""The part of TensorFlow's protobuf schema that graphs need.

Enums are read as integers and maps as lists of entries, which are the same on the wire.
The message classes are made at run time, so their instances are typed `Any`.
"""

from typing import Any

from google.protobuf import message

from tff_xla._src.frontends.tensorflow.graph import messages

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


_Graph = messages.make_class(_MESSAGES, "Graph", one_of="Value")


def parse_graph(data: bytes) -> Any:
    """Parses a serialised `GraphDef`."""
    try:
        return _Graph.FromString(data)
    except message.DecodeError as error:
        raise ValueError(f"The TensorFlow graph is corrupt: {error}") from None
