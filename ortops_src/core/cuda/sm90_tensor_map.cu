#include "core/cuda/launch.cuh"
#include "core/cuda/sm90_tensor_map.h"

namespace ortops::cuda {

TensorMap tensor_map(const void* data, int64_t cols, std::initializer_list<MapAxis> axes) {
  // Through the runtime, as the library must load without a driver.
  static const auto encode = [] {
    void* entry = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &entry, 12000, cudaEnableDefault),
          "finding the driver's tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(entry);
  }();

  cuuint64_t sizes[5] = {static_cast<cuuint64_t>(cols)}, strides[4];
  cuuint32_t box[5] = {kPanelCols}, steps[5] = {1, 1, 1, 1, 1}, rank = 1;
  for (const MapAxis& axis : axes) {
    sizes[rank] = axis.size, strides[rank - 1] = 2 * axis.stride, box[rank] = axis.box;
    ++rank;
  }
  TensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(data), sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw RuntimeError(concat("encoding a TMA tensor map failed with status ", status));
  return map;
}

}  // namespace ortops::cuda
