#include "ops/registry.h"

#include "ops/activation/activation.h"
#include "ops/alibi/alibi.h"
#include "ops/attention/attention.h"
#include "ops/cached_attention/cached_attention.h"
#include "ops/collective/all_reduce.h"
#include "ops/eagle/eagle.h"
#include "ops/matmul/fused_linear.h"
#include "ops/matmul/matmul.h"
#include "ops/norm/norm.h"
#include "ops/quant_linear/quant_linear.h"
#include "ops/quantize/quantize.h"
#include "ops/sampling/sampling.h"
#include "ops/softmax/softmax.h"
#include "ops/speculative/speculative.h"
#include "ops/tokens/tokens.h"

namespace ortops {

const std::vector<Op>& all_ops() {
  // Never destroyed: sessions may outlive static destructors.
  static const auto& ops = *new std::vector<Op>{
      rms_norm_op(),            //
      layer_norm_op(),          //
      rms_norm_quant_op(),      //
      matmul_op(),              //
      linear_op(),              //
      fused_linear_op(),        //
      softmax_op(),             //
      alibi_bias_op(),          //
      attention_op(),           //
      cached_attention_op(),    //
      sample_tokens_op(),       //
      eagle_draft_op(),         //
      activation_op(),          //
      pack_tokens_op(),         //
      take_rows_op(),           //
      embed_layer_norm_op(),    //
      rms_norm_grad_op(),       //
      layer_norm_grad_op(),     //
      activation_grad_op(),     //
      softmax_grad_op(),        //
      attention_grad_op(),      //
      all_reduce_op(),          //
      layer_norm_quant_op(),    //
      quantize_op(),            //
      quant_linear_op(),        //
      fused_quant_linear_op(),  //
      eagle_prepare_op(),       //
      eagle_expand_op(),        //
      eagle_flatten_op(),       //
      eagle_accept_op(),        //
      eagle_move_op(),          //
  };
  return ops;
}

}  // namespace ortops
