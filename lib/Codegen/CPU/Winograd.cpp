// A 3 x 3 convolution in fewer multiplications: the input and the filters are transformed tile by
// tile, multiplied as matrices, and transformed back. A tile of side m takes (m + 2)² products in
// place of 9 m².
#include "WinogradFallback.h"
#include "WinogradTransforms.h"
#include "kiln/Codegen/Common/ScalarKernels.h"

namespace kiln {

/// With fewer, the transforms or the larger filters cost more than is saved.
constexpr int64_t kFewestChannels = 32, kFewestTiles = 36;
/// For filters that are not weights, and so are transformed at each call.
constexpr int64_t kFewestTilesAtRunTime = 256;
/// Tiles of side 4 make the filters four times as large.
constexpr int64_t kMostWeightsForSide4 = 1 << 19;
/// A block reads all filters, which takes too long for few tiles. Many leave threads idle.
constexpr int64_t kFewestTilesPerBlock = 12, kMostTilesPerBlock = 48;

/// Integer tiles have side 2. Their filters are doubled along each side to stay whole, and so the
/// sums, which must still fit int32, are four times too large.
constexpr int64_t kMostIntegerChannels = kDeepestByteSum / 2 / 9;

namespace {

class Winograd : ConvolutionLoops {
public:
  Winograd(const KernelContext &context, const ContractionGroup &group)
      : context(context), group(group), target(context.target()), filter(group.inputs[*group.rhs]),
        image(group.inputs[1 - *group.rhs]), isInteger(!group.weight) {}

  bool match() {
    Loops others = group.parallelLoops();
    llvm::erase(others, group.vectorLoop);
    for (int64_t loop : group.reductionLoops) {
      auto *moving = llvm::find_if(others, [&](int64_t other) {
        return image.strides[other].sameAs(image.strides[loop]) && filter.strides[other].is(0);
      });
      if (image.strides[loop].is(1)) {
        channel = loop;
      } else if (group.extents[loop].is(3) && moving != others.end()) {
        taps.push_back(loop);
        plane.push_back(*moving);
        others.erase(moving);
      }
    }
    if (taps.size() == 3) {
      taps.erase(taps.begin());
      others.push_back(plane[0]);
      plane.erase(plane.begin());
    }
    for (int64_t loop : group.reductionLoops)
      if (loop != channel && !llvm::is_contained(taps, loop))
        slices.push_back(loop);
    batch = others;
    auto isWide = [&](int64_t loop) {
      int64_t extent = group.extents[loop].staticValue();
      return extent >= kFewestChannels && extent % target.lanes() == 0;
    };
    if (!llvm::isPowerOf2_64(target.lanes()) || slices.size() > 1 ||
        (!slices.empty() &&
         (isInteger || group.dequantisesWeights() || !group.iterations(slices).isStatic())) ||
        taps.size() != 2 || channel < 0 || !isWide(channel) || !isWide(group.vectorLoop) ||
        !image.strides[group.vectorLoop].is(0) ||
        llvm::any_of(batch, [&](int64_t loop) { return !filter.strides[loop].is(0); }))
      return false;
    for (int64_t scale : group.scales)
      if (llvm::any_of(batch,
                       [&](int64_t loop) { return !group.inputs[scale].strides[loop].is(0); }))
        return false;
    channels = (group.iterations(slices) * group.extents[channel]).staticValue();
    filters = group.extents[group.vectorLoop].staticValue();
    if (isInteger)
      return channels <= kMostIntegerChannels && channels % (2 * target.lanes()) == 0 &&
             group.rhsIsWeight && image.buffer.type.getElementType().isInteger(16) && pays(2);
    return (9 * channels * filters <= kMostWeightsForSide4 && pays(4)) || pays(2);
  }

  Value emit() {
    matrices = WinogradTransforms(side, isInteger ? 2 : 1);
    for (int64_t loop : batch)
      grid.push_back(group.extents[loop]);
    for (int64_t loop : plane)
      grid.push_back(ceilDiv(group.extents[loop], side));
    tiles = product(grid);
    iree::Buffer weights = buffer({points, channels, filters}, image);
    bool isNarrow = isInteger || group.dequantisesWeights();
    if (!isNarrow)
      transformFilter(matrices.filter, weights);
    block = isNarrow ? 0 : tilesPerBlock();
    iree::Buffer patches = pointBuffer(channels, image.buffer.type.getElementType());
    iree::Buffer products = pointBuffer(filters, group.initial.getType());
    if (!block)
      patches.value = eachTile(
          "winograd_input", image.buffer, patches, channel,
          [&](VectorCode &code, const Shape &corner, const Size &position) {
            transformInput(code, corner,
                           {code.b.memory({}), position, {code.b.import(pointStride(channels))}});
          });
    TiledGroup matmul = multiplication(patches, weights, products), direct(group, target);
    direct.s.vectors = isNarrow ? matmul.s.vectors : 1;
    direct.s.panels = ceilDiv(direct.s.columns, direct.s.nr());
    direct.pack(context);
    SmallVector<iree::Buffer> inputs;
    for (const View &view : llvm::drop_begin(group.inputs, 2 + group.scales.size()))
      inputs.push_back(view.buffer);
    // Integers are exact.
    if (!isInteger)
      llvm::append_range(inputs, direct.buffers());
    if (block)
      return emitBlocks(matmul, direct, inputs);

    if (isNarrow)
      matmul.packed[*group.rhs] = transformNarrowFilter(matrices.filter, matmul, direct);
    products.value = emitTiles(context, matmul);
    inputs.push_back(products);
    return eachTile("winograd_output", inputs, group.output.buffer, group.vectorLoop,
                    [&](VectorCode &code, const Shape &corner, const Size &position) {
                      transformBack(code, corner,
                                    {code.b.memory(products.value),
                                     position,
                                     {code.b.import(pointStride(filters))}},
                                    direct);
                    });
  }

private:
  bool pays(int64_t candidate) {
    side = candidate;
    points = (side + 2) * (side + 2);
    // A dynamic batch may be 1, and a dynamic image is taken to be large.
    int64_t count = std::max<int64_t>(group.iterations(batch).staticValue(), 1), outputs = count;
    for (int64_t loop : plane) {
      int64_t extent = group.extents[loop].isStatic() ? group.extents[loop].staticValue() : 32;
      count *= llvm::divideCeilSigned(extent, side);
      outputs *= extent;
    }
    return count >= (group.rhsIsWeight ? kFewestTiles : kFewestTilesAtRunTime) &&
           3 * count * side * side <= 4 * outputs;
  }

  bool isWholeTiles(int64_t loop) const {
    return group.extents[loop].isStatic() && (group.extents[loop] % side).is(0);
  }

  /// With the elements of `like`.
  static iree::Buffer buffer(const Shape &shape, const View &like) {
    return {{}, like.buffer.type.clone(staticShape(shape)), shape};
  }

  /// Narrow filters stay so in memory, and each call transforms them into the panels of `matmul`.
  /// The kernel takes the image too, which keeps it from running ahead of time.
  iree::Buffer transformNarrowFilter(const Matrix &matrix, const TiledGroup &matmul,
                                     const TiledGroup &direct) {
    int64_t words = direct.group.extents[channel].staticValue(),
            width = matmul.packedWidth(*group.rhs);
    Size panel = words * direct.s.packing.terms() * width;
    iree::Buffer result = buffer({points, matmul.s.panels, panel}, image);
    auto emit = [&](iree::KernelBody &b) {
      TileCode code(b, direct);
      VectorCode(b, target.lanes()).repeat(0, words, [&](const Size &word) {
        Size position = b.item * panel + word * (direct.s.packing.terms() * width);
        for (int64_t term : llvm::seq(direct.s.packing.terms())) {
          SmallVector<Values, 4> grids(direct.s.vectors);
          for (int64_t tap : llvm::seq(9)) {
            Shape at = llvm::map_to_vector<4>(direct.group.reductionLoops, [&](int64_t loop) {
              return loop == channel ? word : loop == taps[0] ? tap / 3 : tap % 3;
            });
            for (int64_t vector : llvm::seq(direct.s.vectors))
              grids[vector].push_back(code.weightsAt(b.item, vector * target.lanes(), at, term));
          }
          for (const Values &elements : grids) {
            for (int64_t point = 0; Value x : transformed(b, matrix, elements))
              vector::StoreOp::create(
                  b, x, b.memory({}),
                  (position + matmul.s.panels * panel * point++).materialize(b));
            position = position + width / direct.s.vectors;
          }
        }
      });
    };
    result.value =
        context.dispatch("winograd_filter", matmul.s.panels, direct.buffers(), result, emit)[0];
    return result;
  }

  /// With sizes as arguments, so that all layers share the kernel.
  void transformFilter(const Matrix &matrix, iree::Buffer &result) {
    View source = filter;
    iree::Buffer written = result;
    for (Shape *sizes : {&source.strides, &source.buffer.shape, &written.shape})
      *sizes = asArguments(context.b, *sizes);
    auto emit = [&](iree::KernelBody &b) {
      Shape at(group.extents.size(), 0), sizes = b.import(written.shape);
      moveAlong(at, channel, b.item);
      at[group.vectorLoop] = {b, b.enterLoop(0, sizes[2]).getInductionVar()};
      Values elements;
      for (int64_t tap : llvm::seq(9)) {
        std::tie(at[taps[0]], at[taps[1]]) = std::pair(tap / 3, tap % 3);
        elements.push_back(arith::ExtFOp::create(b, b.getF64Type(), readView(b, source, at)));
      }
      for (Size position = b.item * sizes[2] + at[group.vectorLoop];
           Value x : transformed(b, matrix, elements))
        b.store(arith::TruncFOp::create(b, b.getF32Type(), x), b.memory({}),
                std::exchange(position, position + sizes[1] * sizes[2]));
    };
    result.value = context.dispatch("winograd_filter", channels, source.buffer, written, emit)[0];
  }

  /// The channels of all slices count as those of one image.
  void moveAlong(Shape &at, int64_t loop, const Size &index) const {
    at[loop] = index;
    if (loop == channel && !slices.empty())
      std::tie(at[slices[0]], at[loop]) =
          std::pair(index / group.extents[loop], index % group.extents[loop]);
  }

  /// The index in each loop of the group at which the tile at `place` of the grid starts.
  Shape cornerOf(const Shape &place) const {
    Shape corner(group.extents.size(), 0);
    for (auto [loop, index] : llvm::zip(llvm::concat<const int64_t>(batch, plane), place))
      corner[loop] = llvm::is_contained(plane, loop) ? index * side : index;
    return corner;
  }

  /// Runs `emit` for each vector of `loop` in each tile, with its corner, and its position in a
  /// [tile, channel] matrix.
  Value eachTile(StringRef name, ArrayRef<iree::Buffer> inputs, const iree::Buffer &result,
                 int64_t loop, function_ref<void(VectorCode &, const Shape &, const Size &)> emit) {
    int64_t width = loop == channel ? channels : filters;
    int64_t lanes = target.lanes() * (isInteger && loop == channel ? 2 : 1);
    Size items = product(ArrayRef(grid).drop_back());
    return context.dispatch(name, items, inputs, result, [&](iree::KernelBody &b) {
      VectorCode code(b, lanes);
      Shape counts = b.import(grid), at = b.unflatten(b.item, ArrayRef(counts).drop_back());
      at.emplace_back();
      code.nested({counts.back(), width / lanes}, {}, [&](const Shape &inner, const Values &) {
        at.back() = inner[0];
        Shape corner = cornerOf(at);
        moveAlong(corner, loop, inner[1] * lanes);
        emit(code, corner, (b.item * counts.back() + inner[0]) * width + inner[1] * lanes);
        return Values();
      });
    })[0];
  }

  /// The distance between the matrices of two points. At a power of two, the elements of one tile
  /// would all compete for one set of the cache.
  Size pointStride(int64_t width) const {
    return (block ? block * std::max(channels, filters) : tiles * width) + 2 * kCacheLineFloats;
  }

  iree::Buffer pointBuffer(int64_t width, Type element) const {
    Shape shape{points, pointStride(width)};
    return {{}, block ? nullptr : RankedTensorType::get(staticShape(shape), element), shape};
  }

  /// So many tiles go through all three steps in scratch memory. With 0, each step is a kernel.
  int64_t tilesPerBlock() const {
    int64_t most =
        (kMostScratchFloats / (points + 1) - 2 * kCacheLineFloats) / std::max(channels, filters);
    most = std::min(most, kMostTilesPerBlock);
    int64_t threads = target.getThreads(), count = tiles.staticValue();
    if (count < kFewestTilesPerBlock * threads || most < kFewestTilesPerBlock ||
        count * (channels + filters) < channels * filters)
      return 0;
    int64_t each =
        llvm::divideCeilSigned(count, llvm::divideCeilSigned(count, most * threads) * threads);
    return each < kFewestTilesPerBlock ? 0 : each;
  }

  /// Each point's products take the place of the point before it.
  Value emitBlocks(TiledGroup &matmul, const TiledGroup &direct, SmallVector<iree::Buffer> inputs) {
    matmul.pack(context);
    llvm::append_range(inputs, matmul.buffers());
    auto emit = [&](iree::KernelBody &b) {
      VectorCode code(b, target.lanes());
      Size stride = pointStride(0), first = b.item * block, count = min(tiles - first, block);
      Value memory = b.scratch((points + 1) * stride.staticValue(), b.getF32Type());
      auto eachVector = [&](int64_t loop, function_ref<void(const Shape &, const Size &)> body) {
        Size width = loop == channel ? channels : filters;
        code.nested({count, width / code.lanes}, {}, [&](const Shape &at, const Values &) {
          Shape corner = cornerOf(b.unflatten(first + at[0], grid));
          moveAlong(corner, loop, at[1] * code.lanes);
          body(corner, at[0] * width + at[1] * code.lanes);
          return Values();
        });
      };
      eachVector(channel, [&](const Shape &corner, const Size &position) {
        transformInput(code, corner, {memory, position + stride, {stride}});
      });
      code.repeat(0, points, [&](const Size &point) {
        TileCode multiplying(b, matmul, point);
        Memory &patches = multiplying.inputs[group.lhs()];
        patches.memref = multiplying.output.memref = memory;
        patches.offset = patches.offset + stride;
        multiplying.run({0, matmul.s.panels}, {0, block});
      });
      eachVector(group.vectorLoop, [&](const Shape &corner, const Size &position) {
        transformBack(code, corner, {memory, position, {stride}}, direct);
      });
    };
    Value result = context.dispatch("winograd_" + spelled({points, tiles, filters, channels}),
                                    ceilDiv(tiles, block), inputs, group.output.buffer, emit)[0];
    noteOperations(result, tiles * (2 * points * filters * channels));
    return result;
  }

  /// `patch` has the stride between points.
  void transformInput(VectorCode &code, const Shape &corner, Memory patch) const {
    iree::KernelBody &b = code.b;
    Memory source = code.import(image);
    Values pixels;
    for (int64_t point : llvm::seq(points)) {
      // What lies beyond the image feeds only outputs that are dropped.
      Shape at = corner;
      for (auto [loop, step] : llvm::zip(plane, std::array{point / (side + 2), point % (side + 2)}))
        at[loop] = isWholeTiles(loop) ? at[loop] + step
                                      : min(at[loop] + step, b.import(group.extents[loop]) + 1);
      pixels.push_back(code.load(source.memref, positionOf(source.offset, source.strides, at)));
    }
    for (Value x : transformed(b, matrices.input, pixels))
      code.store(x, patch.memref, std::exchange(patch.offset, patch.offset + patch.strides[0]));
  }

  TiledGroup multiplication(const iree::Buffer &patches, const iree::Buffer &weights,
                            const iree::Buffer &products) {
    ContractionGroup matmul = group;
    matmul.extents = {points, block ? block : tiles, filters, channels};
    matmul.reductionLoops = {3};
    matmul.vectorLoop = 2;
    matmul.resultDims = {{0}, {1}, {2}};
    matmul.epilogue.clear();
    matmul.scales.clear();
    matmul.isDequantised = !isInteger;
    matmul.inputs.assign(2, {patches, 0, {pointStride(channels), channels, 0, 1}});
    matmul.inputs[*group.rhs] = {weights, 0, {channels * filters, 0, 1, filters}};
    matmul.output = {products, 0, {pointStride(filters), filters, 1, 0}};
    return {matmul, target, block};
  }

  void transformBack(VectorCode &code, const Shape &corner, const Memory &products,
                     const TiledGroup &direct) const {
    iree::KernelBody &b = code.b;
    Values sums;
    for (int64_t point : llvm::seq(points))
      sums.push_back(code.load(products.memref, products.offset + products.strides[0] * point));
    Value tile = b.scratch(side * side * target.lanes(), group.initial.getType());
    Values outputs = transformed(b, matrices.output, sums);
    for (int64_t slot = 0; Value x : outputs)
      code.store(x, tile, slot++ * target.lanes());

    Shape counts;
    for (int64_t loop : plane)
      counts.push_back(
          isWholeTiles(loop) ? side : min(b.import(group.extents[loop]) - corner[loop], side));
    if (WinogradTile place{side, corner, counts}; !isInteger)
      code.branch(
          isAccurate(code, place, sums, outputs), [] {},
          [&] { sumDirectly(code, place, group, *this, direct, tile); });
    code.nested(counts, {}, [&](const Shape &inner, const Values &) {
      Shape at = corner;
      for (auto [loop, step] : llvm::zip(plane, inner))
        at[loop] = at[loop] + step;
      Value value = code.load(tile, (inner[0] * side + inner[1]) * target.lanes());
      if (isInteger)
        value = arith::ShRSIOp::create(b, value, code.splat(b.getI32IntegerAttr(2)));
      finishVector(code, group, at, value);
      return Values();
    });
  }

  const KernelContext &context;
  const ContractionGroup &group;
  Target target;
  const View &filter, &image;
  const bool isInteger;

  int64_t channels = 0, filters = 0, side = 0, points = 0, block = 0;
  WinogradTransforms matrices;
  /// The batch's extents, then the number of tiles along each side of the plane.
  Shape grid;
  Size tiles;
};

} // namespace

static bool isSumOfProducts(const ContractionGroup &group) {
  return group.initial ==
             Builder(group.initial.getContext()).getZeroAttr(group.initial.getType()) &&
         (isa_and_present<BlockArgument>(group.weight) || group.dequantisesWeights() ||
          sumsByteProducts(*group.reduction->body));
}

/// With a dilation of d, every d-th row and column make up an image with a plain window.
static void splitByDilation(ContractionGroup &group) {
  Shape &strides = group.inputs[group.lhs()].strides;
  for (int64_t tap : group.reductionLoops) {
    int64_t reach = strides[tap].staticValue(), loop = -1, step = 0;
    for (int64_t other : group.parallelLoops())
      if (int64_t own = strides[other].staticValue(); own > step && own <= reach)
        std::tie(loop, step) = std::pair(other, own);
    if (!group.extents[tap].is(3) || loop < 0 || reach == step || reach % step != 0 ||
        !(group.extents[loop] % (reach / step)).is(0))
      continue;
    for (Loops &dim : group.resultDims)
      if (auto *found = llvm::find(dim, loop); found != dim.end())
        dim.insert(found + 1, std::ssize(group.extents));
    group.extents[loop] = group.extents[loop] / (reach / step);
    group.extents.push_back(reach / step);
    for (View &view : llvm::concat<View>(group.inputs, MutableArrayRef(group.output))) {
      view.strides.push_back(Size(view.strides[loop]));
      view.strides[loop] = view.strides[loop] * (reach / step);
    }
  }
}

Value emitWinograd(const KernelContext &context, const ContractionGroup &group) {
  if (!group.rhs || !isSumOfProducts(group))
    return {};
  ContractionGroup shared = group;
  splitByDilation(shared);
  // Layers that differ only in their place in a concatenation share their kernels.
  if (View &view = shared.output;
      !group.border && view.buffer.type.hasStaticShape() &&
      !product(view.buffer.shape).sameAs(group.iterations(group.parallelLoops()))) {
    for (Shape *sizes : {&view.strides, &view.buffer.shape})
      *sizes = asArguments(context.b, *sizes);
    view.offset = asArgument(context.b, view.offset);
  }
  Winograd winograd(context, shared);
  return winograd.match() ? winograd.emit() : Value();
}

} // namespace kiln
