"""What Shoal knows of TFLite's schema, as of LiteRT 2.4. Anything else in a file is refused.

To declare a field is to promise that the importer heeds it. A field whose name starts with an
underscore cannot change a result: it is a description, is obsolete, or repeats what tensors say.
"""

from shoal.graph.importers.tflite.flatbuffer import Schema

_ENUMS = {
    "TensorType": """FLOAT32 FLOAT16 INT32 UINT8 INT64 STRING BOOL INT16 COMPLEX64 INT8 FLOAT64
        COMPLEX128 UINT64 RESOURCE VARIANT UINT32 UINT16 INT4 BFLOAT16 INT2 UINT4 FLOAT8_E4M3FN
        FLOAT8_E5M2""",
    "ActivationFunctionType": "NONE RELU RELU_N1_TO_1 RELU6 TANH SIGN_BIT",
    "CustomOptionsFormat": "FLEXBUFFERS",
    "DimensionType": "DENSE SPARSE_CSR",
    "FullyConnectedOptionsWeightsFormat": "DEFAULT SHUFFLED4x16INT8",
    "LSTMKernelType": "FULL BASIC",
    "MirrorPadMode": "REFLECT SYMMETRIC",
    "Padding": "SAME VALID",
}

_STRUCTURE = {
    "Model": """version:uint operator_codes:[OperatorCode] subgraphs:[SubGraph] _description:string
        buffers:[Buffer] _metadata_buffer:[int] metadata:[Metadata] signature_defs:[SignatureDef]
        _external_buffer_groups:[uint] _external_buffers:[uint]""",
    "Buffer": "data:[ubyte] offset:ulong size:ulong",
    "Metadata": "name:string buffer:uint",
    "SignatureDef": """inputs:[TensorMap] outputs:[TensorMap] signature_key:string _tag:string
        subgraph_index:uint""",
    "TensorMap": "name:string tensor_index:uint",
    "SubGraph": """tensors:[Tensor] inputs:[int] outputs:[int] operators:[Operator] _name:string
        _debug_metadata_index:int=-1""",
    "OperatorCode": """deprecated_builtin_code:byte custom_code:string version:int=1
        builtin_code:int""",
    "Operator": """opcode_index:uint inputs:[int] outputs:[int] builtin_options:BuiltinOptions
        custom_options:[ubyte] _custom_options_format:CustomOptionsFormat
        _mutating_variable_inputs:[bool] intermediates:[int] large_custom_options_offset:ulong
        large_custom_options_size:ulong builtin_options_2:BuiltinOptions2
        _debug_metadata_index:int=-1""",
    "Tensor": """shape:[int] type:TensorType buffer:uint name:string
        quantization:QuantizationParameters is_variable:bool sparsity:SparsityParameters
        shape_signature:[int] _has_rank:bool _variant_tensors:[uint] external_buffer:uint""",
    "QuantizationParameters": """_min:[float] _max:[float] scale:[float] zero_point:[long]
        details:QuantizationDetails quantized_dimension:int""",
    "BlockwiseQuantization": "scales:int zero_points:int block_size:int block_shape:[int]",
    "SparsityParameters": "traversal_order:[int] block_map:[int] dim_metadata:[DimensionMetadata]",
    "DimensionMetadata": """format:DimensionType dense_size:int array_segments:SparseIndexVector
        array_indices:SparseIndexVector""",
    "Int32Vector": "values:[int]",
    "Uint16Vector": "values:[ushort]",
    "Uint8Vector": "values:[ubyte]",
}

_ACTIVATION = "fused_activation_function:ActivationFunctionType"
_ASYMMETRIC = "asymmetric_quantize_inputs:bool"
_BIAS_TYPE = "quantized_bias_type:TensorType"  # that of the sums, which matters if there is no bias
_DILATIONS = "dilation_w_factor:int=1 dilation_h_factor:int=1"
_LSTM = f"{_ACTIVATION} cell_clip:float proj_clip:float"
_WINDOW = "padding:Padding stride_w:int stride_h:int"

# By their numbers in the union. Those that are left out have no fields that Shoal knows.
_OPTIONS = {
    1: ("Conv2DOptions", f"{_WINDOW} {_ACTIVATION} {_DILATIONS} {_BIAS_TYPE}"),
    2: ("DepthwiseConv2DOptions", f"{_WINDOW} _depth_multiplier:int {_ACTIVATION} {_DILATIONS}"),
    5: ("Pool2DOptions", f"{_WINDOW} filter_width:int filter_height:int {_ACTIVATION}"),
    6: ("SVDFOptions", f"rank:int {_ACTIVATION} {_ASYMMETRIC}"),
    7: ("RNNOptions", f"{_ACTIVATION} {_ASYMMETRIC}"),
    8: (
        "FullyConnectedOptions",
        f"""{_ACTIVATION} weights_format:FullyConnectedOptionsWeightsFormat keep_num_dims:bool
        {_ASYMMETRIC} _{_BIAS_TYPE} quant_spec:[ubyte]""",
    ),
    9: ("SoftmaxOptions", "beta:float"),
    10: ("ConcatenationOptions", f"axis:int {_ACTIVATION}"),
    11: ("AddOptions", f"{_ACTIVATION} pot_scale_int16:bool=1"),
    12: ("L2NormOptions", _ACTIVATION),
    13: ("LocalResponseNormalizationOptions", "radius:int bias:float alpha:float beta:float"),
    14: ("LSTMOptions", f"{_LSTM} kernel_type:LSTMKernelType {_ASYMMETRIC}"),
    15: (
        "ResizeBilinearOptions",
        "_new_height:int _new_width:int align_corners:bool half_pixel_centers:bool",
    ),
    17: ("ReshapeOptions", "new_shape:[int]"),
    19: ("SpaceToDepthOptions", "block_size:int"),
    21: ("MulOptions", _ACTIVATION),
    23: ("GatherOptions", "axis:int batch_dims:int"),
    27: ("ReducerOptions", "keep_dims:bool"),
    28: ("SubOptions", f"{_ACTIVATION} pot_scale_int16:bool=1"),
    29: ("DivOptions", _ACTIVATION),
    30: ("SqueezeOptions", "squeeze_dims:[int]"),
    31: ("SequenceRNNOptions", f"time_major:bool {_ACTIVATION} {_ASYMMETRIC}"),
    32: (
        "StridedSliceOptions",
        """begin_mask:int end_mask:int ellipsis_mask:int new_axis_mask:int shrink_axis_mask:int
        offset:bool""",
    ),
    35: ("SplitOptions", "_num_splits:int"),
    37: ("CastOptions", "_in_data_type:TensorType _out_data_type:TensorType"),
    40: ("ArgMaxOptions", "_output_type:TensorType"),
    49: ("TransposeConvOptions", f"{_WINDOW} {_ACTIVATION} {_BIAS_TYPE}"),
    50: ("SparseToDenseOptions", "_validate_indices:bool"),
    55: ("ShapeOptions", "_out_type:TensorType"),
    57: ("ArgMinOptions", "_output_type:TensorType"),
    58: ("FakeQuantOptions", "min:float max:float num_bits:int narrow_range:bool"),
    59: ("PackOptions", "_values_count:int axis:int"),
    61: ("OneHotOptions", "axis:int"),
    64: ("UnpackOptions", "_num:int axis:int"),
    69: (
        "BidirectionalSequenceLSTMOptions",
        f"{_LSTM} merge_outputs:bool time_major:bool=1 {_ASYMMETRIC}",
    ),
    70: (
        "BidirectionalSequenceRNNOptions",
        f"time_major:bool {_ACTIVATION} merge_outputs:bool {_ASYMMETRIC}",
    ),
    71: (
        "UnidirectionalSequenceLSTMOptions",
        f"{_LSTM} time_major:bool {_ASYMMETRIC} diagonal_recurrent_tensors:bool",
    ),
    74: ("ResizeNearestNeighborOptions", "align_corners:bool half_pixel_centers:bool"),
    75: ("LeakyReluOptions", "alpha:float"),
    77: ("MirrorPadOptions", "mode:MirrorPadMode"),
    79: ("SplitVOptions", "_num_splits:int"),
    80: ("UniqueOptions", "_idx_out_type:TensorType=2"),
    87: ("ReverseSequenceOptions", "seq_dim:int batch_dim:int"),
    92: ("IfOptions", "then_subgraph_index:int else_subgraph_index:int"),
    93: ("WhileOptions", "cond_subgraph_index:int body_subgraph_index:int"),
    94: ("DepthToSpaceOptions", "block_size:int"),
    101: ("BatchMatMulOptions", f"adj_x:bool adj_y:bool {_ASYMMETRIC}"),
    102: ("CumsumOptions", "exclusive:bool reverse:bool"),
    103: ("CallOnceOptions", "init_subgraph_index:int"),
    106: (
        "Conv3DOptions",
        f"""padding:Padding stride_d:int stride_w:int stride_h:int {_ACTIVATION}
        dilation_d_factor:int=1 {_DILATIONS}""",
    ),
    111: ("VarHandleOptions", "container:[ubyte] shared_name:[ubyte]"),
    115: ("BucketizeOptions", "boundaries:[float]"),
    116: ("GeluOptions", "approximate:bool"),
}
_OPTIONS_2 = {
    21: (
        "StableHLOCompositeOptions",  # its decomposition says all that its attributes do
        """_name:string decomposition_subgraph_index:int _composite_attributes:[ubyte]
        _composite_attributes_format:CustomOptionsFormat _version:int""",
    ),
}

SCHEMA = Schema(
    _STRUCTURE | dict([*_OPTIONS.values(), *_OPTIONS_2.values()]),
    _ENUMS,
    {
        "BuiltinOptions": {number: name for number, (name, _) in _OPTIONS.items()},
        "BuiltinOptions2": {number: name for number, (name, _) in _OPTIONS_2.items()},
        "QuantizationDetails": dict(
            enumerate(["CustomQuantization", "BlockwiseQuantization", "MultiAxisQuantization"], 1)
        ),
        "SparseIndexVector": {1: "Int32Vector", 2: "Uint16Vector", 3: "Uint8Vector"},
    },
)
