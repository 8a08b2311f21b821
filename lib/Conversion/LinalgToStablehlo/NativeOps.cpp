// The ops for which StableHLO has something better than a formula.
#include "Translator.h"
#include "kiln/Conversion/Driver.h"
#include "kiln/Conversion/TorchToLinalg/Window.h"
#include "kiln/Passes.h"

namespace kiln {
#define GEN_PASS_DEF_CONVERTTORCHFORSTABLEHLO
#include "kiln/Passes.h.inc"
} // namespace kiln

namespace kiln::to_linalg {
namespace {

class StablehloBuilder : public Builder {
public:
  using Builder::Builder;

  bool hasLoops() const override { return false; }
  bool sortsWhole(const Size &) const override { return true; }
  bool scansWhole(const Size &length) const override { return length.isStatic(); }

  Tensor nativeConvolution(const Tensor &input, const Tensor &filter,
                           const std::optional<Tensor> &bias, const Window &window,
                           const Indices &before, const Indices &shape, int64_t groups) override {
    if (input.isEmpty())
      return {};
    auto [padded, amounts] = padForWindow(input, window, before, shape, constant(0, input.dtype()));
    std::string plane = llvm::join(
        llvm::map_range(llvm::seq(window.rank()), [](int64_t dim) { return std::to_string(dim); }),
        ", ");
    std::string layout = llvm::formatv("conv<[b, f, {0}]x[o, i, {0}]->[b, f, {0}]>", plane);
    Operation *op = iree::createOp(
        *this, "stablehlo.convolution", {padded, filter},
        RankedTensorType::get(staticShape(shape), torch::signless(input.dtype())),
        {{"dimension_numbers", iree::opaque(*this, to_stablehlo::kDialect, layout)},
         {"window_strides", getDenseI64ArrayAttr(window.stride)},
         {"rhs_dilation", getDenseI64ArrayAttr(window.dilation)},
         {"padding", DenseIntElementsAttr::get(
                         RankedTensorType::get({window.rank(), 2}, getI64Type()), amounts)},
         {"feature_group_count", getI64IntegerAttr(groups)},
         {"batch_group_count", getI64IntegerAttr(1)},
         to_stablehlo::fullPrecision(*this)});
    Tensor sums = wrap(op->getResult(0), input.dtype(), shape);
    return !bias ? sums : generate(shape, sums.dtype(), [&](const Indices &at) {
      Scalar sum = sums[at];
      return sum + (*bias)[{at[1]}].to(sum.dtype());
    });
  }

  Tensor nativeIntegerConvolution(const Tensor &input, const Tensor &filter, int64_t inputZero,
                                  const Window &window, const Indices &before, const Indices &shape,
                                  int64_t groups) override {
    Tensor levels = generate(input.shape(), resultDtype(), [&](const Indices &at) {
      return input[at].to(resultDtype()) - static_cast<double>(inputZero);
    });
    return nativeConvolution(levels, convert(filter, resultDtype()), std::nullopt, window, before,
                             shape, groups);
  }

  Tensor insertSlice(const Tensor &source, const Tensor &target, const Indices &offsets,
                     const Indices &steps) override {
    if (source.isEmpty() || llvm::equal(source.shape(), target.shape(), std::mem_fn(&Size::sameAs)))
      return source.isEmpty() ? target : source;
    return wrap(tensor::InsertSliceOp::create(*this, source, target, mixedSizes(*this, offsets),
                                              mixedSizes(*this, source.shape()),
                                              mixedSizes(*this, steps)),
                target.dtype(), target.shape());
  }

  Tensor scatter(const Tensor &target, const Tensor &indices, const Tensor &updates,
                 Update kind) override {
    if (target.isEmpty() || updates.isEmpty())
      return target;
    Type wide = kind == Update::Replace              ? target.dtype()
                : target.dtype().isUnsignedInteger() ? torch::int64Dtype(context)
                                                     : torch::computeDtype(target.dtype());
    Value old = convert(target, wide);
    StringLiteral numbers =
        "scatter<update_window_dims = [2], inserted_window_dims = [1], input_batching_dims = [0], "
        "scatter_indices_batching_dims = [0], scatter_dims_to_operand_dims = [1], index_vector_dim "
        "= 2>";
    Operation *op = iree::createOp(
        *this, "stablehlo.scatter", {old, indices, convert(updates, wide)}, old.getType(),
        {{"scatter_dimension_numbers", iree::opaque(*this, to_stablehlo::kDialect, numbers)}},
        /*hasBody=*/true);
    // In the order of the enum.
    constexpr std::array kJoins{"", "stablehlo.add", "stablehlo.multiply", "stablehlo.maximum",
                                "stablehlo.minimum"};
    Type element = torch::signless(wide);
    to_stablehlo::addScalarRegion(
        *this, op->getRegion(0), {element, element}, [&](ValueRange two) -> Value {
          return kind == Update::Replace ? two[1]
                                         : iree::createOp(*this, kJoins[llvm::to_underlying(kind)],
                                                          two, two[0].getType())
                                               ->getResult(0);
        });
    return convert(wrap(op->getResult(0), wide, target.shape()), target.dtype());
  }
};

struct ConvertTorchForStablehlo : impl::ConvertTorchForStablehloBase<ConvertTorchForStablehlo> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    auto isUnsigned = [](Type type) {
      auto tensor = dyn_cast<torch::ValueTensorType>(type);
      return tensor && tensor.hasRankAndDtype() && tensor.getDtype().isUnsignedInteger();
    };
    UnitAttr mark = UnitAttr::get(&getContext());
    for (auto [number, type] : llvm::enumerate(function.getArgumentTypes()))
      if (isUnsigned(type))
        function.setArgAttr(number, to_stablehlo::kUnsignedAttribute, mark);
    for (auto [number, type] : llvm::enumerate(function.getResultTypes()))
      if (isUnsigned(type))
        function.setResultAttr(number, to_stablehlo::kUnsignedAttribute, mark);
    nameLocations(function);
    StablehloBuilder builder(&getContext(), checkValues);
    if (failed(convertFunction(
            function, [&](Operation *op) { return builder.lower(op); }, /*fixesLoops=*/true)))
      signalPassFailure();
  }
};

} // namespace
} // namespace kiln::to_linalg
