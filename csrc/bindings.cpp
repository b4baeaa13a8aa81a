// The Python module. Its types are in src/multigraft/backends/cpu/_native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "require.h"
#include "runner/runner.h"

namespace nb = nanobind;

namespace multigraft {

namespace {

using Array = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Vector = std::vector<float>;

// NumPy cannot export bfloat16, so a bfloat16 array arrives as uint16.
Tensor to_tensor(const Array& array) {
  constexpr nb::dlpack::dtype kFloat16 = {uint8_t(nb::dlpack::dtype_code::Float), 16, 1};
  const bool float32 = array.dtype() == nb::dtype<float>(), float16 = array.dtype() == kFloat16;
  require(float32 || float16 || array.dtype() == nb::dtype<uint16_t>(), "an unsupported dtype");
  require(array.size() > 0 && array.shape(0) < 1 << 24 && array.shape(1) < 1 << 24,
          "a matrix is empty or too large");
  return {array.data(), float32 ? Dtype::kFloat32 : float16 ? Dtype::kFloat16 : Dtype::kBfloat16,
          static_cast<int>(array.shape(0)), static_cast<int>(array.shape(1))};
}

template <class T>
void read(nb::handle value, T& field) { field = nb::cast<T>(value); }

// Copies the items, because reading an item can run Python code that changes a list.
nb::tuple items_of(nb::handle value) { return nb::tuple(nb::cast<nb::sequence>(value)); }

// nanobind's own conversion is noexcept, so a failed allocation would end the process.
template <class T>
void read(nb::handle value, std::vector<T>& field) {
  const nb::object items = nb::steal(PySequence_Fast(value.ptr(), "expected a sequence"));
  if (!items) throw nb::python_error();
  field.reserve(PySequence_Fast_GET_SIZE(items.ptr()));
  // The list is not copied, as a history can be long. It may shrink, so its size is read each time.
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(items.ptr()); ++i) {
    const nb::handle item = PySequence_Fast_GET_ITEM(items.ptr(), i);
    if constexpr (std::is_same_v<T, int>) {
      if (int plain; nb::try_cast(item, plain, false)) {
        field.push_back(plain);
        continue;
      }
    }
    if constexpr (std::is_same_v<T, std::vector<int>>) {
      read(nb::borrow(item), field.emplace_back());
    } else {
      field.push_back(nb::cast<T>(nb::borrow(item)));
    }
  }
}

template <class T>
T take(nb::handle value) {
  T field = {};
  read(value, field);
  return field;
}

SampleSpec to_sample_spec(const nb::tuple& source) {
  SampleSpec spec;
  const nb::object sampling = source[0];
  read(sampling.attr("logit_bias"), spec.logit_bias);
  read(sampling.attr("repetition_penalty"), spec.repetition_penalty);
  read(sampling.attr("frequency_penalty"), spec.frequency_penalty);
  read(sampling.attr("presence_penalty"), spec.presence_penalty);
  read(sampling.attr("temperature"), spec.temperature);
  read(sampling.attr("min_p"), spec.min_p);
  read(sampling.attr("top_k"), spec.top_k);
  read(sampling.attr("top_p"), spec.top_p);
  read(source[1], spec.vocab_size);
  read(source[2], spec.uniform);
  read(source[3], spec.num_logprobs);
  read(source[4], spec.history);
  read(source[5], spec.num_prompt_tokens);
  read(source[6], spec.banned);
  const auto allowed = nb::cast<nb::bytes>(source[7]);
  spec.allowed.assign(allowed.c_str(), allowed.size());
  return spec;
}

// Keeps other threads from freeing what native code reads without the GIL.
struct Owners {
  std::vector<nb::object> adapters;
  std::vector<Array> arrays;

  Tensor tensor(nb::handle value) { return to_tensor(arrays.emplace_back(nb::cast<Array>(value))); }
  std::vector<std::pair<const Adapter*, float>> blend(nb::handle items) {
    std::vector<std::pair<const Adapter*, float>> found;
    for (nb::handle item : items_of(items)) {
      const auto [adapter, strength] = nb::cast<std::pair<nb::object, float>>(item);
      found.emplace_back(nb::cast<const Adapter*>(adapters.emplace_back(adapter)), strength);
    }
    return found;
  }
};

void read_images(nb::handle images, nb::handle positions, SequenceInput& input, Owners& owners) {
  for (nb::handle item : items_of(images)) {
    const auto [first, array] = nb::cast<std::pair<int, nb::object>>(item);
    const Tensor rows = owners.tensor(array);
    require(rows.dtype == Dtype::kFloat32, "an image's embeddings must be float32");
    input.images.push_back({first, rows.outputs, rows.inputs, (const float*)rows.data});
  }
  if (nb::try_cast(positions, input.rotary_offset, false)) return;
  using Axes = nb::ndarray<const int, nb::shape<kRotaryAxes, -1>, nb::c_contig, nb::device::cpu>;
  if (Axes axes; nb::try_cast(positions, axes) && axes.size()) {
    input.rotary_positions.assign(axes.data(), axes.data() + axes.size());
  } else {
    require(nb::try_cast(positions, input.rotary_offset),
            "expected three rotary positions for each token");
  }
}

SequenceInput to_input(const nb::tuple& source, Owners& owners) {
  // Its later fields serve only a back end that runs ahead.
  require(source.size() >= 13, "expected a SequenceInput");
  SequenceInput input;
  read(source[0], input.tokens);
  read(source[1], input.start);
  read(source[2], input.blocks);
  input.adapters = owners.blend(source[3]);
  for (nb::handle item : items_of(source[4])) {
    const auto spec = nb::cast<nb::tuple>(item);
    require(spec.size() == 8, "expected a SampleSpec");
    input.sample_specs.push_back(to_sample_spec(spec));
  }
  read(source[5], input.targets);
  read(source[6], input.num_target_logprobs);
  read(source[7], input.target_vocab_size);
  read(source[8], input.state);
  read(source[9], input.state_writes);
  read(source[10], input.num_hidden);
  read_images(source[11], source[12], input, owners);
  return input;
}

nb::list run(Runner& runner, nb::handle source) {
  Owners owners;
  std::vector<SequenceInput> batch;
  for (nb::handle input : items_of(source)) {
    batch.push_back(to_input(nb::cast<nb::tuple>(input), owners));
  }
  std::vector<SequenceOutput> outputs;
  {
    const nb::gil_scoped_release release;
    outputs = runner.run(batch);
  }
  nb::list result;
  for (const SequenceOutput& output : outputs) {
    nb::list scores;
    for (const Scores& each : output.scores) {
      scores.append(nb::make_tuple(each.value, each.rank, each.top_tokens, each.top_values));
    }
    const nb::bytes hidden(output.hidden.data(), sizeof(float) * output.hidden.size());
    result.append(nb::make_tuple(output.finite, output.tokens, scores, hidden));
  }
  return result;
}

template <class T>
std::vector<T> to_vector(nb::handle value) {
  if (value.is_none()) return {};
  const auto array =
      nb::cast<nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>>(value);
  return {array.data(), array.data() + array.size()};
}

Matrix add_matrix(Model& model, int outputs, int inputs, std::optional<Format> format,
                  nb::handle order) {
  return model.add_matrix(outputs, inputs, format, to_vector<int>(order));
}

// `fields` has an array of bytes for each of the format's, in order.
void pack_quantized(Model& model, const Matrix& matrix, int first_output, nb::handle fields) {
  using Bytes = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
  model.expect_own(matrix);
  std::vector<Bytes> arrays;
  for (nb::handle item : items_of(fields)) arrays.push_back(nb::cast<Bytes>(item));
  require(matrix.format() && arrays.size() == Format::kEnd && arrays.back().shape(0) < 1 << 24,
          "expected the fields of a quantized matrix");
  QuantizedTensor tensor = {{}, static_cast<int>(arrays.back().shape(0))};
  for (int f = 0; f < Format::kEnd; ++f) {
    const Format& format = *matrix.format();
    const auto field = Format::Field(f);
    const size_t width = field == Format::kCodes
                             ? matrix.inputs()
                             : format.num_items(field, matrix.inputs()) * format.item_bytes(field);
    require(arrays[f].shape(0) == size_t(tensor.outputs) && arrays[f].shape(1) == width,
            "a field does not fit its matrix");
    tensor.fields[f] = arrays[f].data();
  }
  model.pack(matrix, first_output, tensor);
}

void make_adapter(Adapter* self, Model& model, nb::handle modules) {
  Owners owners;
  const auto tensor = [&](nb::handle value) -> std::optional<Tensor> {
    if (value.is_none()) return {};
    return owners.tensor(value);
  };
  std::vector<ModuleDelta> deltas;
  for (nb::handle item : items_of(modules)) {
    const auto each = nb::cast<nb::tuple>(item);
    require(each.size() == 9, "expected a site and a ModuleDelta");
    deltas.push_back({nb::cast<Site>(each[0]), tensor(each[1]), tensor(each[2]),
                      nb::cast<float>(each[3]), to_vector<int>(each[4]), tensor(each[5]),
                      to_vector<float>(each[6]), to_vector<float>(each[7]),
                      to_vector<float>(each[8])});
  }
  model.seal();
  const nb::gil_scoped_release release;
  new (self) Adapter(model, std::move(deltas));
}

// A tower is packed while steps run. A decoder keeps the GIL, which is slow to get back.
void pack(Model& model, const Matrix& matrix, int first_output, const Array& array) {
  const Tensor tensor = to_tensor(array);
  std::optional<nb::gil_scoped_release> release;
  if (model.is_tower) release.emplace();
  model.pack(matrix, first_output, tensor);
}

struct OwningEncoding : Encoding {
  using Encoding::Encoding;

  std::vector<nb::object> adapters;
};

void make_encoding(OwningEncoding* self, Model& model, nb::handle inputs, nb::handle carried,
                   Buffer output, nb::handle adapters) {
  Owners owners;
  Crop crop = {{}, take<std::vector<Buffer>>(carried), output, owners.blend(adapters)};
  for (nb::handle item : items_of(inputs)) {
    const auto [buffer, array] = nb::cast<std::pair<Buffer, nb::object>>(item);
    crop.inputs.emplace_back(buffer, owners.tensor(array));
  }
  model.seal();
  {
    const nb::gil_scoped_release release;
    new (self) OwningEncoding(model, crop);
  }
  self->adapters = std::move(owners.adapters);
}

template <class>
using Handle = nb::handle;

// A method that builds an op from its fields, in their order.
template <class Kind, class... Fields>
std::vector<Site> add(Model& model, Handle<Fields>... fields) {
  return model.add(Kind{take<Fields>(fields)...});
}

// A constructor that builds a part of an op from its fields, in their order.
template <class Kind, class... Fields>
void make(Kind* self, Handle<Fields>... fields) {
  new (self) Kind{take<Fields>(fields)...};
}

Projection make_projection(Matrix weight, nb::handle bias, std::optional<Matrix> centre) {
  return {weight, take<Vector>(bias), centre};
}

}  // namespace

}  // namespace multigraft

NB_MODULE(_native, module) {
  using namespace multigraft;
  nb::set_leak_warnings(false);  // A program may exit with an engine still open.
  module.def("instruction_sets", &instruction_sets);
  module.attr("PAGE_TOKENS") = kPageTokens;

  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("relu", Activation::kRelu)
      .value("relu2", Activation::kRelu2)
      .value("sigmoid", Activation::kSigmoid)
      .value("identity", Activation::kIdentity);
  nb::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("float16", Dtype::kFloat16)
      .value("bfloat16", Dtype::kBfloat16);
  nb::enum_<Offsets>(module, "Offsets")
      .value("none", Offsets::kNone)
      .value("minimums", Offsets::kMinimums)
      .value("zero_points", Offsets::kZeroPoints);
  nb::class_<Format>(module, "Format")
      .def(nb::init<int, int, Dtype, Offsets, bool, bool, bool, std::array<int8_t, 16>, float>())
      .def("is_supported", &Format::is_supported)
      .def("bytes", [](const Format& format, int outputs, int inputs) {
        require(format.is_supported() && outputs >= 0 && inputs >= 0, "bad format or shape");
        return ceil_div(outputs, kPanelColumns) * format.panel_bytes(inputs);
      });
  nb::class_<Buffer>(module, "Buffer");
  nb::class_<Matrix>(module, "Matrix");
  nb::class_<Site>(module, "Site");
  nb::class_<Epilogue>(module, "Epilogue").def(nb::init<bool, float, float, float>());
  nb::class_<Columns>(module, "Columns").def(nb::init<Buffer, int, int>());
  nb::class_<ClampedSwiglu>(module, "ClampedSwiglu").def(nb::init<float, float>());
  nb::class_<Recurrence>(module, "Recurrence")
      .def("__init__",
           make<Recurrence, Buffer, Buffer, Columns, Vector, Vector, int, int, int, int>);
  nb::class_<Routing>(module, "Routing")
      .def("__init__", make<Routing, int, bool, Vector, int, int, bool, float, float, Vector>);
  nb::class_<Projection>(module, "Projection")
      .def(nb::new_(&make_projection), nb::arg(), nb::arg(), nb::arg().none());

  nb::class_<Model>(module, "Model")
      .def(nb::init<std::string, bool, int, bool>(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg() = false)
      .def("buffer", &Model::add_buffer)
      .def("matrix", add_matrix, nb::arg(), nb::arg(), nb::arg().none() = nb::none(),
           nb::arg().none() = nb::none())
      .def("pack_quantized", pack_quantized)
      .def("pack", pack)
      .def("embed",
           add<Embed, Buffer, Matrix, std::optional<Matrix>, float, std::optional<Matrix>, bool>,
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg())
      .def("angles", add<Angles, Buffer, Vector, float, std::vector<int>>)
      .def("norm", add<Norm, Buffer, Buffer, int, int, int, Vector, Vector, float, bool, bool>)
      .def("linear", add<Linear, Buffer, Buffer, std::vector<Projection>, Epilogue>)
      .def("rope", add<Rope, Buffer, Buffer, int, int, int>)
      .def("attend",
           add<Attend, Buffer, Buffer, int, int, int, int, float, int, float, Vector, Vector, bool>)
      .def("attend_all", add<AttendAll, Buffer, Buffer, int, int, int, float>)
      .def("clamp", add<Clamp, Buffer, Buffer, float, float>)
      .def("standardize", add<Standardize, Buffer, float, Vector, Vector>)
      .def("merge", add<Merge, Buffer, Buffer, int>)
      .def("gather", add<Gather, std::vector<Columns>, Buffer>)
      .def("gate", add<Gate, Columns, Columns, Buffer, Activation, bool>)
      .def("scale", add<Scale, Columns, float, float, int>)
      .def("convolve", add<Convolve, Columns, Buffer, Vector, Vector, Activation>)
      .def("delta_rule", add<DeltaRule, Recurrence, Columns>)
      .def("selective_scan", add<SelectiveScan, Recurrence, Vector, float, float>)
      .def("activate", add<Activate, Buffer, Buffer, Activation>)
      .def("experts",
           add<Experts, Buffer, Buffer, Buffer, std::vector<Projection>, Routing, Activation,
               std::optional<ClampedSwiglu>, bool>,
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg())
      .def("select", add<Select, std::vector<Buffer>>);

  nb::class_<Adapter>(module, "Adapter").def("__init__", make_adapter, nb::keep_alive<1, 2>());

  nb::class_<OwningEncoding>(module, "Encoding")
      .def("__init__", make_encoding, nb::keep_alive<1, 2>())
      .def("result", [](OwningEncoding& self) {
        const std::span<const float> values = self.result();
        return nb::bytes(values.data(), values.size_bytes());
      });

  nb::class_<Runner>(module, "Runner")
      .def("__init__",
           [](Runner* self, Model& model, int max_rows, int max_context, int block_size,
              nb::handle num_blocks, int num_slots, int num_threads, bool processed,
              bool logprobs) {
             const RunnerConfig config = {max_rows, max_context, block_size,
                                          take<std::vector<int>>(num_blocks), num_slots};
             new (self) Runner(model.seal(), config, num_threads, {processed, logprobs});
           },
           nb::keep_alive<1, 2>())
      .def("run", run)
      .def("encode", [](Runner& self, OwningEncoding& encoding, int stage, int begin, int end) {
        const nb::gil_scoped_release release;
        self.encode(encoding, stage, begin, end);
      });
}
